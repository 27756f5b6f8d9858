from sslkd.cli.main import main

main()
