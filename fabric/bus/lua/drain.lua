#!lua flags=allow-oom
-- Drains the live workers with this name or id, or puts them back in service.
-- params: worker, drained
-- reply:  how many there are
local KEY = import 'schema'
local call, params, reply = import 'base'
local commit = import 'dispatch'
local Sweep = import 'sweep'
local Worker = import 'workers'

local matched = {}
for _, id in ipairs(call('HKEYS', KEY.workers)) do
  local worker = Worker.get(id)
  if worker and (id == params.worker or worker.name == params.worker) and call('EXISTS', KEY.heartbeat .. id) == 1 then
    worker.drained = params.drained
    Worker.put(id, worker)
    matched[#matched + 1] = worker
  end
end
for _, worker in ipairs(matched) do Sweep.revisit(worker) end
commit()
return reply(#matched)
