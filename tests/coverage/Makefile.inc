EXTRA_DIST += tests/coverage/exit.h tests/coverage/lines.awk tests/coverage/run

coverage:
	+$(top_srcdir)/tests/coverage/run
.PHONY: coverage
