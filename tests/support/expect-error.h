#pragma once

#include <errno.h>
#include <stage/base.h>
#include <string.h>

#include "harness/harness.h"

/* @call returns @err, and leaves a message that contains @text. */
#define EXPECT_ERROR(err, text, call)                                            \
	do {                                                                     \
		EXPECT_EQ(err, call);                                            \
		EXPECT_TRUE(strstr(stage_last_error(), text))                    \
		{                                                                \
			TH_LOG("wanted '%s' in '%s'", text, stage_last_error()); \
		}                                                                \
	} while (0)
