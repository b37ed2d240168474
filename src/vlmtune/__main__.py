from vlmtune.cli.main import main

raise SystemExit(main())
