from lakestream_operator.cli.main import main

main()
