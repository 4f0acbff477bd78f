from deltastats.cli.app import main

main()
