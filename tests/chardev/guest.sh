# shellcheck shell=bash
# Runs a program of the build in a QEMU guest that has CUSE. The guest has no disk and no network:
# its initramfs holds busybox, the modules, and the files that it is given with their libraries.

unpacked=${XDG_CACHE_HOME:-$HOME/.cache}/libstage/root
# A script may choose another kernel, and the modules to load from it, in order.
guest_kernel=$unpacked
guest_modules=(fuse cuse)

# Prints what is missing, if anything is.
guest_lacks() {
	local need

	[ "$(uname -m)" = x86_64 ] || echo "an x86-64 host"
	for need in qemu-system-x86_64 cpio; do
		command -v "$need" >/dev/null || echo "$need"
	done
	for need in "$guest_kernel/boot/vmlinuz" "$unpacked/usr/bin/busybox"; do
		[ -e "$need" ] || echo "$need"
	done
}

# guest_add_libraries ROOT FILE: those that FILE needs.
guest_add_libraries() {
	local name library

	while read -r name _ library _; do
		case $name in
		/*) install -D "$name" "$1$name" ;;
		lib*) [ -e "$1/lib/$name" ] || install -D "$library" "$1/lib/$name" ;;
		esac
	done < <(LD_LIBRARY_PATH=${top_builddir:?}/libstage/.libs ldd "$2")
}

# guest_add ROOT PATH: a program of the build, or what libtool's script of that name would run.
guest_add() {
	local program=${top_builddir:?}/$2

	[ ! -e "${program%/*}/.libs/${2##*/}" ] || program=${program%/*}/.libs/${2##*/}
	install -D "$program" "$1/build/$2" && guest_add_libraries "$1" "$program"
}

# guest_init COMMAND...: the second serial port carries the output, and then the status.
guest_init() {
	local name

	cat <<-'END'
		#!/bin/busybox sh
		/bin/busybox --install -s /bin
		mount -t devtmpfs dev /dev
		mount -t proc proc /proc
		mount -t sysfs sys /sys
		export top_srcdir=/source top_builddir=/build PATH=/bin:/build/tools/stagectl
		cd /build
	END
	for name in "${guest_modules[@]}"; do
		echo "[ ! -e /lib/modules/$name.ko ] || insmod /lib/modules/$name.ko"
	done
	for name in "${!STAGE_@}" ASAN_OPTIONS LSAN_OPTIONS TSAN_OPTIONS UBSAN_OPTIONS; do
		[ -z "${!name-}" ] || echo "export $name=${!name@Q}"
	done
	echo "{ ${*@Q}; echo \"guest status \$?\"; } </dev/null 2>&1 | cat >/dev/ttyS1"
	echo 'reboot -f'
}

# guest_run ROOT COMMAND...: boots ROOT, passes COMMAND's output through and returns its status.
guest_run() {
	local root=$1 status

	mkdir -p "$root"/{dev,proc,sys,tmp,lib}
	install -D "$unpacked/usr/bin/busybox" "$root/bin/busybox"
	cp -r "$guest_kernel/lib/modules" "$root/lib/"
	guest_init "${@:2}" >"$root/init"
	chmod -R a+rX "$root"
	chmod +x "$root/init"
	(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$root.cpio"
	# Clang's TSan needs more than the default CPU's instructions. Without norandmaps, the
	# sanitizers of older compilers crash at start on newer kernels.
	timeout --foreground 600 qemu-system-x86_64 -accel tcg -cpu max -m 1024 -nodefaults \
		-nic none -display none -no-reboot \
		-kernel "$guest_kernel/boot/vmlinuz" -initrd "$root.cpio" \
		-append 'console=ttyS0 quiet panic=-1 norandmaps mitigations=off' \
		-serial "file:$root.console" -serial "file:$root.output" </dev/null
	tr -d '\r' <"$root.output" | grep -v '^guest status '
	status=$(sed -n 's/^guest status \([0-9]*\).*/\1/p' "$root.output")
	[ "$status" = 0 ] || sed 's/^/# console: /' "$root.console"
	return "${status:-1}"
}
