from fedsap_app.cli import main

main()
