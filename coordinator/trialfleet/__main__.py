from trialfleet.cli.main import main

main()
