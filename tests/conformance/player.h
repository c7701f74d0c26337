/* Plays a trace through the public interface. */
#pragma once

#include "trace.h"

/* Returns false at the first wrong answer, after printing its line and @server. Leaves no map. */
bool play_trace(const struct trace *trace, struct stage_ctx *ctx, const char *server);
