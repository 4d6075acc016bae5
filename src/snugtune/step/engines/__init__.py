"""The ways to run the step on one process or many, behind the one interface of `engine.Engine`."""
