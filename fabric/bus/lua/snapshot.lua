#!lua flags=allow-oom
-- The shard's live workers, its pools, its settings, and the server that holds it.
-- reply:  {{{WorkerRecord, profile}, ...}, {{id, PoolRecord, workers that fit}, ...}, the shard's hash, INFO's text}
local KEY = import 'schema'
local call, reply, SHARD = import 'base'
local commit = import 'dispatch'
local Sweep = import 'sweep'

Sweep.run()
commit()

local workers, records = {}, call('HGETALL', KEY.workers)
for i = 1, #records, 2 do
  if call('EXISTS', KEY.heartbeat .. records[i]) == 1 then
    workers[#workers + 1] = { records[i + 1], call('HGET', KEY.profiles, records[i]) or '' }
  end
end
local pools, counts = {}, call('HGETALL', KEY.pools)
for i = 1, #counts, 2 do
  pools[#pools + 1] = { counts[i], counts[i + 1], call('SCARD', KEY.pool_workers .. counts[i]) }
end
local info = redis.pcall('INFO', 'memory', 'persistence')
return reply({ workers, pools, call('HGETALL', SHARD), type(info) == 'string' and info or '' })
