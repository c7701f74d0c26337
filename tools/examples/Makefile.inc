if HAVE_ZLIB
noinst_PROGRAMS += tools/examples/fashion-mnist
tools_examples_fashion_mnist_SOURCES = tools/examples/fashion-mnist.c \
	tools/examples/idx.c tools/examples/idx.h \
	tools/examples/producer.c tools/examples/producer.h
tools_examples_fashion_mnist_CPPFLAGS = $(AM_CPPFLAGS) $(ZLIB_CFLAGS)
tools_examples_fashion_mnist_LDADD = libstage/libstage.la $(ZLIB_LIBS)
tools_examples_fashion_mnist_LDFLAGS = -no-install
endif

noinst_PROGRAMS += tools/examples/camera-join
tools_examples_camera_join_LDADD = libstage/libstage.la
tools_examples_camera_join_LDFLAGS = -no-install

noinst_PROGRAMS += tools/examples/chardev-hello
tools_examples_chardev_hello_CPPFLAGS = -I$(top_srcdir)/uapi
tools_examples_chardev_hello_LDADD =

noinst_PROGRAMS += tools/examples/ring-hello
tools_examples_ring_hello_LDADD = libstage/libstage.la
tools_examples_ring_hello_LDFLAGS = -no-install

noinst_PROGRAMS += tools/examples/stage-file
tools_examples_stage_file_CPPFLAGS = $(AM_CPPFLAGS) $(URING_CFLAGS)
tools_examples_stage_file_LDADD = libstage/libstage.la $(URING_LIBS)
tools_examples_stage_file_LDFLAGS = -no-install
