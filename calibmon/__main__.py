from calibmon.cli.main import main

main()
