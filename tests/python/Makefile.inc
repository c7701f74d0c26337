# The .py files are distributed by libstage/python/Makefile.inc.
if !SANITIZED
SH_TESTS += tests/python/test-oldest-torch.sh tests/python/test-python.sh
endif
