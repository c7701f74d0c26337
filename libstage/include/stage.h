/*
 * libstage: hand tensors from producers to consumers, by key, across threads and processes.
 *
 * Open a context, open a map in it, then put and pop: with the blocking calls of <stage/map.h>,
 * or many at a time on the rings of <stage/ring.h>.
 */
#ifndef STAGE_H
#define STAGE_H

#include <stage/base.h>
#include <stage/batch.h>
#include <stage/context.h>
#include <stage/device.h>
#include <stage/map.h>
#include <stage/pipeline.h>
#include <stage/posted.h>
#include <stage/ring.h>
#include <stage/snapshot.h>
#include <stage/stats.h>
#include <stage/tensor.h>
#include <stage/threads.h>
#include <stage/version.h>

#endif
