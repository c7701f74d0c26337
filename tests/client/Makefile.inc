C_TESTS += tests/client/test-buffers
C_TESTS += tests/client/test-calls
C_TESTS += tests/client/test-give-up
tests_client_test_give_up_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/client/test-lifetimes
tests_client_test_lifetimes_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/client/test-memory-waits
tests_client_test_memory_waits_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/client/test-misuse
C_TESTS += tests/client/test-posted
tests_client_test_posted_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/client/test-proxy
C_TESTS += tests/client/test-ring
C_TESTS += tests/client/test-sleep
tests_client_test_sleep_LDADD = $(TROUBLE_LDADD)
C_TESTS += tests/client/test-wakeups

SH_TESTS += tests/client/test-readme.sh
check_PROGRAMS += tests/client/readme
nodist_tests_client_readme_SOURCES = tests/client/readme.c
tests_client_readme_LDADD = libstage/libstage.la
tests_client_readme_LDFLAGS = -no-install
CLEANFILES += tests/client/readme.c

tests/client/readme.c: README.md
	$(AM_V_GEN)$(MKDIR_P) $(@D) && \
		$(AWK) '/^```$$/ && inside { exit } inside; /^```c$$/ { inside = 1 }' $< >$@

# The same program with a child that dies before its put, and a shorter wait.
check_PROGRAMS += tests/client/readme-dying
nodist_tests_client_readme_dying_SOURCES = tests/client/readme-dying.c
tests_client_readme_dying_LDADD = libstage/libstage.la
tests_client_readme_dying_LDFLAGS = -no-install
CLEANFILES += tests/client/readme-dying.c

tests/client/readme-dying.c: tests/client/readme.c
	$(AM_V_GEN)$(SED) 's/must(stage_put(/_exit(9); &/; s/10 \* STAGE_SEC/100 * STAGE_MSEC/' $< >$@
