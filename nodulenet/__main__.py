from nodulenet.cli import run

run()
