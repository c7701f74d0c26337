/* NumPy's .npz: a zip archive, compressed or not, with a .npy file for each array. */
#include "archive.h"

#ifdef HAVE_LIBZIP
#include <string.h>
#include <zip.h>

#include "../late_library.h"

#define MEMBER_SUFFIX ".npy"
#define ZIP(name)     LATE(libzip, name)

static void *libzip;

static int npz_open(struct archive *archive)
{
	zip_error_t error;
	int code, status = late_library_open("an .npz file", LIBZIP_SONAME, &libzip);

	if (status)
		return status;
	archive->reader = ZIP(zip_open)(archive->path, ZIP_RDONLY, &code);
	if (!archive->reader) {
		ZIP(zip_error_init_with_code)(&error, code);
		notice("%s: %s", archive->path,
		       code == ZIP_ER_NOZIP ? "it is cut off, or is not an .npz archive" :
					      ZIP(zip_error_strerror)(&error));
		ZIP(zip_error_fini)(&error);
		return STATUS_FAILED;
	}
	for (zip_int64_t i = 0; i < ZIP(zip_get_num_entries)(archive->reader, 0); i++) {
		const char *name = ZIP(zip_get_name)(archive->reader, i, 0) ?: "";
		const char *suffix = strrchr(name, '.');

		if (!suffix || strcmp(suffix, MEMBER_SUFFIX) != 0)
			suffix = strchr(name, '\0');
		archive_add(archive, name, suffix - name);
	}
	return STATUS_DONE;
}

static int read_member(struct input *input, void *dst, size_t len, size_t *got)
{
	zip_int64_t nr = ZIP(zip_fread)(input->source, dst, len);

	*got = nr < 0 ? 0 : nr;
	if (nr < 0)
		return failure("%s: %s", input->name, ZIP(zip_file_strerror)(input->source));
	return STATUS_DONE;
}

static int npz_load(struct archive *archive, const struct binding *binding, const char *name,
		    struct loaded *loaded)
{
	struct input input = { name, -1, .read_some = read_member };
	zip_stat_t stat;
	size_t got;
	char past_end;
	int status;

	if (!ZIP(zip_stat_index)(archive->reader, binding->member, 0, &stat))
		input.source = ZIP(zip_fopen_index)(archive->reader, binding->member, 0);
	if (!input.source)
		return failure("%s: %s", name, ZIP(zip_strerror)(archive->reader));
	input.left = (int64_t)stat.size;
	status = load_npy(binding, &input, loaded);
	/* libzip compares the checksum only when a read finds the end. */
	if (!status)
		status = input_read(&input, &past_end, 1, &got);
	ZIP(zip_fclose)(input.source);
	return status;
}

static void npz_close(void *reader)
{
	ZIP(zip_discard)(reader);
}

const struct archive_format npz_format = { ".npz", npz_open, npz_load, npz_close };
#else
static int npz_open(struct archive *archive)
{
	return built_without("an .npz file", "libzip", "libzip-dev");
}

const struct archive_format npz_format = { ".npz", npz_open };
#endif
