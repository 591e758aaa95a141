import sys

from airflow_llm_batch.cli.app import main

sys.exit(main())
