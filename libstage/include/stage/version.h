/**
 * DOC: Version
 *
 * The release that these headers belong to. A program that is built with them runs with that
 * release and with every later libstage.so.0.
 */
#ifndef STAGE_VERSION_H
#define STAGE_VERSION_H

#include <stage/base.h>

/**
 * define STAGE_VERSION_MAJOR - The three numbers of the release, for use in #if.
 */
#define STAGE_VERSION_MAJOR 0
#define STAGE_VERSION_MINOR 2
#define STAGE_VERSION_PATCH 0

#endif
