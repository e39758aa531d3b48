from errorbar.cli import main

main()
