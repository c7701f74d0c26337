/* Loading UCX so that it does not change the program's signals or output. */
#pragma once

#include <locale.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include "net/module.h"

/* clang-format off */
#define UCX_CALLS(X) \
	X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release) \
	X(ucp_get_version) X(ucp_init_version) X(ucp_cleanup) \
	X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_get_address) \
	X(ucp_worker_release_address) X(ucp_worker_get_efd) X(ucp_worker_arm) \
	X(ucp_worker_progress) X(ucp_ep_create) X(ucp_ep_close_nbx) \
	X(ucp_tag_send_nbx) X(ucp_tag_recv_nbx) X(ucp_request_check_status) X(ucp_request_free) \
	X(ucp_tag_send_sync_nbx) \
	X(ucp_request_cancel) X(ucs_status_string) X(ucs_log_push_handler) \
	X(pthread_setattr_default_np) X(uselocale)
/* clang-format on */

struct ucx {
#define UCX_MEMBER(name) typeof(name) *(name);
	UCX_CALLS(UCX_MEMBER)
	unsigned int generation; /* of the process that loaded it */
	bool is_copy, usable;
	struct ucx *previous; /* none is ever freed */
	char *environment[];  /* UCX was loaded with this, and may still point to it */
};

int ucx_load(const struct ucx **ucxp);

/* Held while UCX is loaded, and while a worker starts. */
void ucx_lock(void);
void ucx_unlock(void);

/* Each thread enters before it uses @ucx. One of the application's leaves afterwards. */
void ucx_enter(const struct ucx *ucx);
void ucx_leave(void);
