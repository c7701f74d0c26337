# shellcheck shell=bash disable=SC2034
# What the example's tests share. Data sets are made in ./data.
# shellcheck source=tests/harness/tap.sh
. "${top_srcdir:-.}/tests/harness/tap.sh"

export LC_ALL=C
example=$top_builddir/tools/examples/fashion-mnist
refuse=$top_builddir/tests/examples/refuse
real_data=/usr/share/datasets/fashion-mnist

train_images=data/train-images-idx3-ubyte.gz
train_labels=data/train-labels-idx1-ubyte.gz
test_images=data/t10k-images-idx3-ubyte.gz
test_labels=data/t10k-labels-idx1-ubyte.gz

# Turns the decimal numbers on its input into bytes.
bytes() {
	awk '{ for (i = 1; i <= NF; i++) printf "%c", $i + 0 }'
}

# header DIMENSION...
header() {
	local word

	for word in $((0x800 + $#)) "$@"; do
		echo $((word >> 24)) $((word >> 16 & 255)) $((word >> 8 & 255)) $((word & 255))
	done | bytes
}

# idx FILE DIMENSION...: the elements are the bytes on its input.
idx() {
	mkdir -p data
	{
		header "${@:2}"
		cat
	} | gzip -1 >"$1"
}

# noisy_set IMAGES LABELS COUNT ROWS COLS SEED: a faint pattern for each class, under much noise.
noisy_set() {
	awk -v count="$3" -v pixels=$(($4 * $5)) -v x="$6" '
		function random(n) { return (x = x * 16807 % 2147483647) % n }
		BEGIN {
			printf "" >"labels"
			while (count--) {
				printf "%c", (label = random(10)) >"labels"
				for (i = 0; i < pixels; i++)
					printf "%c", (label + 1) * (i + 1) % 11 * 4 + random(216)
			}
		}' | idx "$1" "$3" "$4" "$5"
	idx "$2" "$3" <labels
}

# noisy_data TRAINING_COUNT TEST_COUNT ROWS COLS. The answers that tests expect are NumPy's.
noisy_data() {
	noisy_set "$train_images" "$train_labels" "$1" "$3" "$4" 1
	noisy_set "$test_images" "$test_labels" "$2" "$3" "$4" 2
}

# More than a map and the window of pops hold together, so that the image producer has to wait.
medium_data() {
	noisy_data 3000 300 28 28
}
medium_answer='297 of 300'

assert_answer() {
	assert_status 0
	assert_output "^correct: $1\$"
}

assert_error() {
	assert_status 1
	assert_output "^fashion-mnist: .*$1"
	refute_output 'correct:|Sanitizer'
}

# Sets $as_user to the words that run a command as an ordinary user. That user may be unable to
# enter the build tree, or any folder above this one, so all is copied here and named from here.
become_user() {
	cp "$example" "$refuse" "$top_builddir"/libstage/.libs/libstage.so.* .
	chmod -R a+rX .
	example=./fashion-mnist
	refuse=./refuse
	as_user=(env LD_LIBRARY_PATH=.)
	[ "$(id -u)" -ne 0 ] || as_user+=(setpriv --reuid=65534 --regid=65534 --clear-groups)
}
