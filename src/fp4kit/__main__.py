from fp4kit.cli.main import main

raise SystemExit(main())
