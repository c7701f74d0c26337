SH_TESTS += tests/docs/test-pages.sh
