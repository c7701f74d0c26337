include tools/examples/Makefile.inc
include tools/bench/Makefile.inc
include tools/stagectl/Makefile.inc
