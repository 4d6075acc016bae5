"""A saved model planned for this machine and run inside its budget: to be evaluated, checked or asked."""
