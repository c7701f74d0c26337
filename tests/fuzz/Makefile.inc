# `make fuzz` runs each target for FUZZ_SECONDS under libFuzzer, ASan and UBSan, and `make fuzz-NAME`
# runs one. To add a target, write tests/fuzz/NAME.c and list it here. NAME.dict is used if present.
FUZZ_TARGETS = \
	tests/fuzz/chardev.c \
	tests/fuzz/device-name.c \
	tests/fuzz/handshake.c \
	tests/fuzz/npy-header.c \
	tests/fuzz/requests.c \
	tests/fuzz/snapshot.c
EXTRA_DIST += tests/fuzz/device-name.dict tests/fuzz/npy-header.dict
if HAVE_NET
FUZZ_TARGETS += tests/fuzz/cluster.c tests/fuzz/frame.c
endif
EXTRA_DIST += tests/fuzz/cluster.dict

FUZZ_SECONDS = 60
FUZZ_FLAGS =
FUZZ_CC = clang
FUZZ_CFLAGS = -O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
# Holds the programs, their corpora and any input that crashed one.
FUZZ_DIR = .build/fuzz

# Only compiled, so that every `make check` keeps the targets from rotting.
check_LTLIBRARIES += tests/fuzz/libtargets.la
tests_fuzz_libtargets_la_SOURCES = $(FUZZ_TARGETS) tests/fuzz/fuzz.c tests/fuzz/fuzz.h
tests/fuzz/%.lo: AM_CPPFLAGS := $(TEST_CPPFLAGS) $(NET_CFLAGS)

FUZZ_RUNS = $(FUZZ_TARGETS:tests/fuzz/%.c=fuzz-%)
FUZZ_PROGS = $(FUZZ_TARGETS:tests/fuzz/%.c=$(FUZZ_DIR)/%)
# Without the CUDA driver, so that no input can reach a real card.
FUZZ_COMMON = $(filter %.c,$(LIBSTAGE_SOURCES) $(LIBSTAGE_NO_CUDA_SOURCES)) tests/fuzz/fuzz.c \
	tests/support/raw.c

$(FUZZ_DIR)/%.o: %.c
	@$(MKDIR_P) $(@D)
	$(AM_V_CC)$(FUZZ_CC) -std=gnu11 $(TEST_CPPFLAGS) $(NET_CFLAGS) $(FUZZ_CFLAGS) -MMD -MP \
		-include support/test-options.h -c -o $@ $<
-include $(wildcard $(FUZZ_DIR)/*/*/*.d $(FUZZ_DIR)/*/*/*/*.d)

$(FUZZ_PROGS): $(FUZZ_DIR)/%: $(FUZZ_DIR)/tests/fuzz/%.o $(FUZZ_COMMON:%.c=$(FUZZ_DIR)/%.o)
	$(AM_V_CCLD)$(FUZZ_CC) $(FUZZ_CFLAGS) -fsanitize=fuzzer -o $@ $^ $(URING_LIBS) \
		$(NET_MODULE_LIBS)

FUZZ_FILEOPS = $(filter %.c,$(tools_stagectl_chardev_libfileops_la_SOURCES))
$(FUZZ_DIR)/chardev: $(FUZZ_FILEOPS:%.c=$(FUZZ_DIR)/%.o)
$(FUZZ_DIR)/npy-header: $(FUZZ_DIR)/tools/stagectl/files/npy_header.o
FUZZ_NET = $(filter %.c,$(libstage_libnet_la_SOURCES))
$(FUZZ_DIR)/cluster $(FUZZ_DIR)/frame: $(FUZZ_NET:%.c=$(FUZZ_DIR)/%.o)

fuzz-programs: $(FUZZ_PROGS)
fuzz: $(FUZZ_RUNS)
$(FUZZ_RUNS): fuzz-%: $(FUZZ_DIR)/%
	@$(MKDIR_P) $<.corpus
	top_srcdir='$(top_srcdir)' $< -max_total_time=$(FUZZ_SECONDS) -timeout=20 -len_control=0 -max_len=512 \
		-verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$<- \
		$(addprefix -dict=,$(wildcard $(top_srcdir)/tests/fuzz/$*.dict)) $(FUZZ_FLAGS) $<.corpus

clean-local: clean-fuzz
clean-fuzz:
	rm -rf $(FUZZ_DIR)
.PHONY: fuzz fuzz-programs $(FUZZ_RUNS) clean-fuzz
