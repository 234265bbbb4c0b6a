from sectorfs.cli.main import main

main(prog_name="sector")
