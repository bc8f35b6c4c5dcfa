from llmtrace._cli import main

main()
