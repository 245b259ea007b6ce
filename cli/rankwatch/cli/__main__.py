from rankwatch.cli.main import main

main()
