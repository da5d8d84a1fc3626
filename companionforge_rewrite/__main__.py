from companionforge_rewrite.cli import run

run()
