# The .py files are distributed by libstage/python/Makefile.inc.
EXTRA_DIST += tests/python/two-nodes
AM_TESTS_ENVIRONMENT += export PYTHON_PRELOAD='$(PYTHON_PRELOAD)';
if !SANITIZED
SH_TESTS += tests/python/test-oldest-torch.sh tests/python/test-python.sh \
	tests/python/test-ray.sh
else
if HAVE_PYTHON
SH_TESTS += tests/python/test-python.sh
endif
endif
