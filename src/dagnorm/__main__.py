from dagnorm.cli.app import main

main()
