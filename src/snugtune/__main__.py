from snugtune.cli.main import main

main()
