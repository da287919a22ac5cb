from convert_large.cli import main

main()
