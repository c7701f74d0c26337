"""The public interface, for test_api.py. An indented line goes on from the one above."""

MODULES = {
    "libstage": """
Aborted < Error < RuntimeError
AccessDenied < Error < PermissionError
AlreadyExists < Error < ValueError
AlreadyPopped < Error < LookupError
Closed < Error < ValueError
DTypeError < InvalidArgument < TypeError
DeviceError < Error < RuntimeError
Disconnected < Error < ConnectionError
Error < Exception
Error.errno
Error.key
Error.late
Error.partial
Error.stored
Error.unanswered
Finished < Error < EOFError
InvalidArgument < Error < ValueError
Lease
Lease.__enter__()
Lease.__iter__()
Lease.ack(fields=None)
Lease.deliveries
Lease.key
Lease.nack(delay=0)
Lease.renew()
Lease.values
LeaseEnded < Error < RuntimeError
Leases
Map
Map.__contains__(key)
Map.__enter__()
Map.__iter__()
Map.abort(message='the map was aborted')
Map.capacity
Map.clear()
Map.close()
Map.dead
Map.device
Map.drop(key=None, *, below=None)
Map.dtypes
Map.entries()
Map.finish()
Map.flush(*, timeout=None)
Map.get(key, indices=None, *, timeout, to_host, max_bytes)
Map.group(name)
Map.groups
Map.incomplete_size()
Map.items(start=0, *, timeout, to_host, max_bytes)
Map.join_timeout
Map.latest(after=None, indices=None, *, timeout, to_host, max_bytes)
Map.lease(key=None, *, timeout, to_host, max_bytes)
Map.lease_many(count, *, min_count=1, linger=0, timeout, to_host, max_bytes)
Map.lease_timeout
Map.max_deliveries
Map.memory_limit
Map.name
Map.names
Map.ordered
Map.overflow
Map.pop(key, indices=None, *, timeout, to_host, max_bytes)
Map.pop_batch(count, indices=None, *, min_count=1, linger=0, ragged=(), timeout, to_host,
    max_bytes)
Map.pop_many(keys, indices=None, *, min_count=1, linger=0, timeout, to_host, max_bytes)
Map.popitem(indices=None, *, timeout, to_host, max_bytes)
Map.posted
Map.put(key, values, indices=None, *, wait=False, timeout=None)
Map.put_batch(keys, columns, indices=None, *, timeout=None)
Map.put_many(items, indices=None, *, timeout=None)
Map.reset()
Map.session
Map.shapes
Map.size()
Map.stats()
Map.ttl
Map.writers
NotFound < Error < LookupError
OutOfMemory < Error < MemoryError
Ragged
Ragged(values, offsets)
Ragged.__getitem__(index)
Ragged.__iter__()
Ragged.__len__()
Ragged.lengths
Ragged.offsets
Ragged.padded(fill=0)
Ragged.values
Removed < Error < LookupError
Session
Session.__enter__()
Session.close()
Session.devices()
Session.empty(shape, dtype, *, wait=False, timeout=None)
Session.endpoint
Session.groups()
Session.holders()
Session.listening
Session.map(name, dtypes=None, *, names=None, shapes=None, ordered=False, capacity=0,
    memory_limit=0, writers=1, device=None, soft_placement=False, watched=False, wait=False,
    timeout=None, groups=None, posted=False, **options)
Session.maps()
Session.pack(tree, *, wait=False, timeout=None)
Session.pools()
Session.quotas()
Session.remove(name)
Session.remove_container(name)
Session.restore(path, *, timeout=None, progress=None)
Session.rings()
Session.save(path, maps=None, *, timeout=None, progress=None)
Session.stats()
Session.waits()
Sharded
Sharded(shards)
Sharded.__contains__(key)
Sharded.__enter__()
Sharded.__iter__()
Sharded.abort(message='the map was aborted')
Sharded.clear()
Sharded.close()
Sharded.dead
Sharded.drop(key=None, *, below=None)
Sharded.dtypes
Sharded.entries()
Sharded.finish()
Sharded.flush(*, timeout=None)
Sharded.get(key, indices=None, *, timeout, to_host, max_bytes)
Sharded.group(name)
Sharded.groups
Sharded.incomplete_size()
Sharded.items(start=0, *, timeout, to_host, max_bytes)
Sharded.latest(after=None, indices=None, *, timeout, to_host, max_bytes)
Sharded.lease(key=None, *, timeout, to_host, max_bytes)
Sharded.lease_many(count, *, min_count=1, linger=0, timeout, to_host, max_bytes)
Sharded.name
Sharded.names
Sharded.ordered
Sharded.pop(key, indices=None, *, timeout, to_host, max_bytes)
Sharded.pop_batch(count, indices=None, *, min_count=1, linger=0, ragged=(), timeout, to_host,
    max_bytes)
Sharded.pop_many(keys, indices=None, *, min_count=1, linger=0, timeout, to_host, max_bytes)
Sharded.popitem(indices=None, *, timeout, to_host, max_bytes)
Sharded.put(key, values, indices=None, *, wait=False, timeout=None)
Sharded.put_batch(keys, columns, indices=None, *, timeout=None)
Sharded.put_many(items, indices=None, *, timeout=None)
Sharded.reset()
Sharded.shapes
Sharded.shard_of(key)
Sharded.shards
Sharded.size()
Sharded.stats()
Stale < Error < LookupError
Tensor
Tensor.__dlpack__(*, stream=None, max_version=None, dl_device=None, copy=None)
Tensor.__dlpack_device__()
Tensor.bits()
Tensor.data_ptr()
Tensor.device
Tensor.dtype
Tensor.nbytes
Tensor.readonly
Tensor.record_stream(stream)
Tensor.shape
Timeout < Error < TimeoutError
TooLarge < InvalidArgument
Tuple
Tuple.indices
Tuple.names
Unanswered < Timeout
WriterDied < Error < RuntimeError
WriterDied.pid
open(endpoint=None, *, listen=False, wait=False, timeout=None, spin=True, mode=0, pool_limit=0,
    job=None, replica=0, task=0, visible_devices=None, secret_file=None, cluster_file=None,
    peer_timeout=None, grace=None, reconnect=False)
unpack(packed)
""",
    "libstage.aio": """
Map
Map(sync)
Map.__aenter__() async
Map.__aiter__()
Map.abort(message='the map was aborted') async
Map.clear() async
Map.close() async
Map.contains(key) async
Map.dead
Map.drop(key=None, *, below=None) async
Map.entries() async
Map.finish() async
Map.flush(*, timeout=None) async
Map.get(key, indices=None, *, timeout, to_host, max_bytes) async
Map.group(name)
Map.incomplete_size() async
Map.items(start=0, *, timeout, to_host, max_bytes)
Map.latest(after=None, indices=None, *, timeout, to_host, max_bytes) async
Map.lease(key=None, *, timeout, to_host, max_bytes) async
Map.lease_many(count, *, min_count=1, linger=0, timeout, to_host, max_bytes) async
Map.pop(key, indices=None, *, timeout, to_host, max_bytes) async
Map.pop_batch(count, indices=None, *, min_count=1, linger=0, ragged=(), timeout, to_host,
    max_bytes) async
Map.pop_many(keys, indices=None, *, min_count=1, linger=0, timeout, to_host, max_bytes) async
Map.popitem(indices=None, *, timeout, to_host, max_bytes) async
Map.put(key, values, indices=None, *, wait=False, timeout=None) async
Map.put_batch(keys, columns, indices=None, *, timeout=None) async
Map.put_many(items, indices=None, *, timeout=None) async
Map.reset() async
Map.size() async
Map.stats() async
Map.sync
Session
Session(sync)
Session.__aenter__() async
Session.close() async
Session.devices() async
Session.empty(shape, dtype, *, wait=False, timeout=None) async
Session.groups() async
Session.holders() async
Session.map(name, dtypes=None, *, watched=False, wait=False, timeout=None, posted=False,
    **description) async
Session.maps() async
Session.pack(tree, *, wait=False, timeout=None) async
Session.pools() async
Session.quotas() async
Session.remove(name) async
Session.remove_container(name) async
Session.restore(path, *, timeout=None, progress=None) async
Session.rings() async
Session.save(path, maps=None, *, timeout=None, progress=None) async
Session.stats() async
Session.sync
Session.waits() async
Sharded
Sharded(shards)
Sharded.__aenter__() async
Sharded.__aiter__()
Sharded.abort(message='the map was aborted') async
Sharded.clear() async
Sharded.close() async
Sharded.contains(key) async
Sharded.dead
Sharded.drop(key=None, *, below=None) async
Sharded.entries() async
Sharded.finish() async
Sharded.flush(*, timeout=None) async
Sharded.get(key, indices=None, *, timeout, to_host, max_bytes) async
Sharded.group(name)
Sharded.incomplete_size() async
Sharded.items(start=0, *, timeout, to_host, max_bytes)
Sharded.latest(after=None, indices=None, *, timeout, to_host, max_bytes) async
Sharded.lease(key=None, *, timeout, to_host, max_bytes) async
Sharded.lease_many(count, *, min_count=1, linger=0, timeout, to_host, max_bytes) async
Sharded.pop(key, indices=None, *, timeout, to_host, max_bytes) async
Sharded.pop_batch(count, indices=None, *, min_count=1, linger=0, ragged=(), timeout, to_host,
    max_bytes) async
Sharded.pop_many(keys, indices=None, *, min_count=1, linger=0, timeout, to_host, max_bytes) async
Sharded.popitem(indices=None, *, timeout, to_host, max_bytes) async
Sharded.put(key, values, indices=None, *, wait=False, timeout=None) async
Sharded.put_batch(keys, columns, indices=None, *, timeout=None) async
Sharded.put_many(items, indices=None, *, timeout=None) async
Sharded.reset() async
Sharded.size() async
Sharded.stats() async
Sharded.sync
open(endpoint=None, *, wait=False, timeout=None, **options) async
""",
    "libstage.device": """
Device
Device(name, *, memory=0, priority=0, local=False, numa_node=None, cuda_ordinal=None, uuid=None)
Device.cuda_ordinal
Device.local
Device.memory
Device.name
Device.numa_node
Device.priority
Device.uuid
DeviceName
DeviceName(text='')
DeviceName.aliases()
DeviceName.full(job, replica, task, type, id)
DeviceName.id
DeviceName.is_complete_specification(other)
DeviceName.is_specification(other)
DeviceName.job
DeviceName.local()
DeviceName.merge(other, *, soft=False)
DeviceName.parse_local(text)
DeviceName.replica
DeviceName.same_address_space(other)
DeviceName.split()
DeviceName.task
DeviceName.type
DeviceSet
DeviceSet(devices=())
DeviceSet.__getitem__(position)
DeviceSet.__len__()
DeviceSet.add(device)
DeviceSet.find(alias)
DeviceSet.match(pattern)
DeviceSet.order()
DeviceSet.order_types()
DeviceSet.place(device, *, job=None, replica=0, task=0, soft=False)
DeviceSet.prioritize_type(type, priority)
DeviceSet.type_priority(type)
DeviceSet.types()
DeviceSpec
DeviceSpec(text='')
DeviceSpec.cuda_ordinal
DeviceSpec.name
DeviceSpec.uuid
GpuIds
GpuIds()
GpuIds.fill(visible_devices, cards)
GpuIds.insert(id, ordinal)
GpuIds.lookup(id)
GpuIds.reset()
Placement
Placement(winner, matches, merged, pattern, softened)
Placement.matches
Placement.merged
Placement.pattern
Placement.softened
Placement.winner
""",
    "libstage.torch": """
DataLoader
DataLoader(dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, num_workers=0,
    collate_fn=None, pin_memory=False, drop_last=False, timeout=0, worker_init_fn=None,
    multiprocessing_context=None, generator=None, *, prefetch_factor=None, persistent_workers=False,
    pin_memory_device='', in_order=True, device=None, restart_workers=False, schedule='static',
    share=None, trainers=None, workers=None)
DataLoader.__iter__()
DataLoader.close()
DataLoader.device
DataLoader.load_state_dict(state_dict)
DataLoader.restart_workers
DataLoader.schedule
DataLoader.share
DataLoader.state_dict()
DataLoader.stats()
DataLoader.trainers
DataLoader.workers
cache(dataset, memory_limit=None, name=None)
empty(shape, dtype=None)
install()
keep_on_cpu(tensor)
uninstall()
""",
    "libstage.tf": """
MapStagingArea
MapStagingArea(dtypes, shapes=None, names=None, shared_name=None, ordered=False, capacity=0,
    memory_limit=0, *, session=None)
MapStagingArea.capacity
MapStagingArea.clear(name=None)
MapStagingArea.dtypes
MapStagingArea.get(key=None, indices=None, name=None)
MapStagingArea.incomplete_size(name=None)
MapStagingArea.map
MapStagingArea.memory_limit
MapStagingArea.name
MapStagingArea.names
MapStagingArea.peek(key, indices=None, name=None)
MapStagingArea.put(key, vals, indices=None, name=None)
MapStagingArea.shapes
MapStagingArea.size(name=None)
dataset(source, start=None)
""",
    "libstage.ray": """
Session
Session.__enter__()
Session.close()
Session.map(name, dtypes=None, *, node=None, **description)
Session.nodes
Session.on(node=None)
Session.remove(name)
Workers
Workers(count, **options)
Workers.count
Workers.options
start(nodes=None, *, pool_limit=0, port=0, peer_timeout=None, timeout=120)
write(dataset, target, *, key=None, **options)
""",
}
