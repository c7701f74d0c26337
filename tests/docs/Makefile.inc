SH_TESTS += tests/docs/test-pages.sh
SH_TESTS += tests/docs/test-blocks.sh
