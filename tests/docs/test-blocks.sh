#!/bin/bash
# The C blocks of the pages under docs/, compiled and run as written. A block that is a fragment
# is included in a program that gives it its variables and prints what it did.
# shellcheck source=tests/tools/common.sh
. "${top_srcdir:-.}/tests/tools/common.sh"

LIBRARIES=$top_builddir/libstage/.libs

# run_block PAGE: builds and runs the program on stdin, in which "block.c" is that page's block.
run_block() {
	local compiler

	read -ra compiler <<<"${CC:-cc} ${SANITIZER_CFLAGS-}"
	awk '/^```/ { on = $0 == "```c"; next } on' "$top_srcdir/docs/$1.md" >block.c
	cat >main.c
	"${compiler[@]}" -std=gnu11 -Wall -Werror -include stage.h -include stdio.h -include assert.h \
		-I"$top_srcdir/libstage/include" -I"$top_srcdir/uapi" main.c -o main \
		-L"$LIBRARIES" -Wl,-rpath,"$LIBRARIES" -lstage
	run ./main
	assert_status 0
}

# run_fragment PAGE: stdin is the rest of a main() that has a context and a map of two integers.
run_fragment() {
	run_block "$1" <<-EOF
		int main(void)
		{
			const struct stage_field fields[] = { { .dtype = STAGE_INT32 },
							      { .dtype = STAGE_INT32 } };
			struct stage_ctx *ctx;
			struct stage_map *map;

			assert(!stage_open(NULL, NULL, &ctx));
			assert(!stage_map_open(ctx, "pairs", STAGE_OPTS(stage_map_desc, fields, 2), NULL,
					       &map));
			$(cat)
			stage_close(ctx);
		}
	EOF
}

# Saves the tutorial's programs under their names, and its commands as "commands". Their cc and
# pkg-config then use the build tree.
follow_the_tutorial() {
	awk '/^```/ { kind = $0; file = "commands"; next }
		kind == "```c" && file == "commands" { file = $2 }
		kind ~ /^```(c|sh)$/ { print >file }' "$top_srcdir/docs/tutorial.md"
	cat >tools <<-EOF
		cc() { command ${CC:-cc} ${SANITIZER_CFLAGS-} -Wall -Werror "\$@" -Wl,-rpath,"$LIBRARIES"; }
		pkg-config() { echo -I"$top_srcdir"/{libstage/include,uapi} -L"$LIBRARIES" -lstage; }
	EOF
}

# The programs name an endpoint, so they run in a network namespace of their own.
test_tutorial() {
	isolate --net
	follow_the_tutorial
	run bash -ec '. ./tools; . ./commands; wait $!'
	assert_status 0
	assert_eq $'x ends with 2.5, label 9\nsum 4950' "$output"
	assert_eq "$(sed -n 's/.*  # //p' commands)" "$output"
}

test_the_tutorials_consumer_ends_when_its_producer_dies() {
	isolate --net
	follow_the_tutorial
	sed -i 's/must(stage_finish(map));/errx(9, "dying");/' producer.c
	run bash -ec '. ./tools; . ./commands'
	assert_status 1
	assert_output '^consumer: .*died'
}

test_semantics() {
	run_fragment semantics <<-'EOF'
		struct stage_tensor image = { &(int){ 3 }, STAGE_SCALAR, .dtype = STAGE_INT32 };
		struct stage_tensor label = { &(int){ 9 }, STAGE_SCALAR, .dtype = STAGE_INT32 };
		struct stage_tensor pair[] = { image, label };
		struct stage_tuple *tuple;
		int64_t key = 7;

		#include "block.c"
		assert(!ret && stage_size(map) == 100);
		assert(!stage_put(map, key, &image, 1, STAGE_OPTS(stage_opts, STAGE_FIELDS(0))));
		assert(!stage_pop(map, key, STAGE_OPTS(stage_opts, .flags = STAGE_NOWAIT), &tuple));
		printf("%d\n", *(int *)tuple->tensors[1].data);
		stage_tuple_release(tuple);
	EOF
	assert_eq 9 "$output"
}

test_architecture() {
	run_fragment architecture <<-'EOF'
		struct stage_tensor nine = { &(int){ 9 }, STAGE_SCALAR, .dtype = STAGE_INT32 };
		struct stage_tuple *tuple = NULL;
		const struct stage_cqe *cqe;
		struct stage_ring *ring;
		int64_t key = 7, tag = 1;

		assert(!stage_ring_new(ctx, 8, &ring));
		assert(!stage_put(map, key, (struct stage_tensor[]){ nine, nine }, 2, NULL));
		#include "block.c"
		printf("%d\n", *(int *)tuple->tensors[1].data);
		stage_tuple_release(tuple);
	EOF
	assert_eq 9 "$output"
}

test_devices() {
	run_block devices <<<'#include "block.c"'
	assert_eq 2500000000 "$output"
}

test_gpu() {
	need_built CUDA
	unset CUDA_VISIBLE_DEVICES
	LD_LIBRARY_PATH=$top_builddir/tests/gpu/standin run_fragment gpu <<-'EOF'
		#define launch_step(data, stream) \
			printf("%d on %d\n", (int)batch->key, batch->tensors[0].device_type)
		const struct stage_field field = { .name = "x", .dtype = STAGE_FLOAT32 };
		struct stage_tensor one = { &(float){ 1 }, STAGE_SCALAR, .dtype = STAGE_FLOAT32 };
		void *stream = NULL;

		assert(!stage_map_open(ctx, "batches",
				       STAGE_OPTS(stage_map_desc, &field, 1, .capacity = 2,
						  .device = "cuda:0"), NULL, &map));
		assert(!stage_put(map, 7, &one, 1, NULL) && !stage_finish(map));
		{
		#include "block.c"
		}
	EOF
	# The program may exit before its stream has let the batch go, which the stand-in remarks on.
	assert_output '^7 on 2$'
}

# The block names a port on every interface, so it runs in a network namespace of its own.
test_hosts() {
	[ -e "$LIBRARIES/libstage-net.so" ] || skip "built without the network module"
	need_program ip
	isolate --net
	ip link set lo up
	head -c 32 /dev/urandom | base64 >stage.secret
	run_block hosts <<-'EOF'
		int main(void)
		{
			struct stage_ctx *ctx;

		#include "block.c"
			puts(stage_listening(ctx));
			stage_close(ctx);
		}
	EOF
	assert_output '^tls://.*:7000$'
}

test_no_block_is_left_out() {
	local page

	for page in "$top_srcdir"/docs/*.md; do
		! grep -qx '```c' "$page" || declare -F "test_$(basename "$page" .md)" >/dev/null ||
			fail "no case runs the C block of $page"
	done
}

tap_main "$@"
