include tools/examples/Makefile.inc
include tools/bench/Makefile.inc
include tools/bench/hosts.inc
include tools/stagectl/Makefile.inc
