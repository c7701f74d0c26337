SH_TESTS += tests/docs/test-pages.sh
SH_TESTS += tests/docs/test-blocks.sh
SH_TESTS += tests/docs/test-links.sh
