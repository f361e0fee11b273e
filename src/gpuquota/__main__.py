from gpuquota.cli.main import main

main()
