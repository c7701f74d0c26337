# Builds the first release and some of its tests, unoptimised, in a copy of its tree. Its own build
# would take five times as long. PYTHON_INCLUDE has Python's headers.
include libstage/sources.inc

C_TESTS = $(addprefix tests/client/test-,buffers calls memory-waits misuse ring wakeups) \
	$(addprefix tests/map/test-,bounds descriptions stream tensorflow)
PROGRAMS = $(C_TESTS) tests/conformance/replay-maps tools/examples/ring-hello tools/stagectl/stagectl
HARNESS = $(filter-out %/specimen.c %/test-checks.c,$(wildcard tests/harness/*.c))

CPPFLAGS = -D_GNU_SOURCE -DHAVE_JANSSON -DPACKAGE_VERSION='"first"' -Iuapi -Ilibstage/include \
	-Ilibstage -Itests -I$(PYTHON_INCLUDE)
CFLAGS = -std=gnu11 -pthread -fPIC -fvisibility=hidden -w -pipe
objects = $(patsubst %.c,%.o,$(filter %.c,$(1)))
LIBRARY = $(call objects,$(LIBSTAGE_SOURCES) $(LIBSTAGE_NO_CUDA_SOURCES))

all: $(PROGRAMS) lib/libstage-net.so libstage/python/libstage/_core.abi3.so

lib/libstage.so.0: $(LIBRARY)
	mkdir -p lib
	$(CC) -shared -o $@ $^ -luring -Wl,-soname,libstage.so.0,--version-script=libstage/libstage.map

lib/libstage-net.so: $(call objects,$(LIBSTAGE_NET_SOURCES)) | lib/libstage.so.0
	$(CC) -shared -o $@ $^ -lsodium -ljansson
	cp $@ libstage/python/libstage

libstage/python/libstage/_core.abi3.so: $(call objects,$(wildcard libstage/python/ext/*.c)) $(LIBRARY)
	$(CC) -shared -o $@ $^ -luring -Wl,--version-script=libstage/python/ext/exports.map

$(C_TESTS): %: %.o $(call objects,$(HARNESS) tests/support/rig.c) other-server.o
$(C_TESTS): LDLIBS = -ldl
tests/support/rig.o: CPPFLAGS += -Dstage_open=rig_stage_open -Dstage_close=rig_stage_close
tests/conformance/replay-maps: $(addprefix tests/conformance/,replay-maps.o player.o trace.o)
tools/examples/ring-hello: tools/examples/ring-hello.o
tools/stagectl/stagectl: $(call objects,$(wildcard tools/stagectl/*.c))
tools/stagectl/stagectl: LDLIBS = -ljansson -ldl

# They name no folder, so LD_LIBRARY_PATH chooses their library.
$(PROGRAMS): lib/libstage.so.0
	$(CC) -pthread -o $@ $(filter %.o,$^) lib/libstage.so.0 $(LDLIBS)
