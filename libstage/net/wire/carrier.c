#include "net/wire/carrier.h"

#include <string.h>

static const struct carrier *const carriers[] = {
#ifdef HAVE_OPENSSL
	&tls_carrier,
#endif
#ifdef HAVE_UCX
	&ucx_carrier,
#endif
};

static int carrier_find(const char *url, const struct carrier **carrierp)
{
	struct address address;
	int ret = address_parse(&address, url);

	if (ret)
		return ret;
	for (size_t i = 0; i < ARRAY_SIZE(carriers); i++) {
		*carrierp = carriers[i];
		if (strncmp(url, carriers[i]->scheme, strlen(carriers[i]->scheme)) == 0)
			return 0;
	}
	return fail(-EPROTONOSUPPORT,
		    "the network module was built without the carrier of \"%s\": tls:// needs "
		    "OpenSSL 3, and ucx:// needs UCX and libsodium",
		    url);
}

int carrier_prepare(const char *url, const struct stage_open_opts *opts, bool is_server,
		    const struct carrier **carrierp, struct credentials *credentials)
{
	int ret = carrier_find(url, carrierp);

	if (ret)
		return ret;
	ret = credentials_read(credentials, opts);
	if (!ret)
		ret = (*carrierp)->prepare(credentials, is_server);
	if (ret)
		explicit_bzero(credentials, sizeof(*credentials));
	return ret;
}

void carrier_release(const struct carrier *carrier, struct credentials *credentials)
{
	if (carrier->release)
		carrier->release(credentials);
	explicit_bzero(credentials, sizeof(*credentials));
}
