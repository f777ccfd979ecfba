from opwright.cli import main

raise SystemExit(main())
