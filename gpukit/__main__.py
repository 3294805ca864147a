from gpukit.cli.main import main

main()
