from ckprof.profiler.cli.main import main

main(prog_name="ckprof")
