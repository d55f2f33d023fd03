#!lua flags=allow-oom
-- A worker leaves the fabric. Its jobs are requeued at no cost of an attempt, if they can be resumed.
-- params: worker
-- reply:  'more' if it must call again, else 'done'
local KEY = import 'schema'
local call, params, reply, BATCH = import 'base'
local now = import 'clock'
local commit = import 'dispatch'
local Lifecycle = import 'lifecycle'
local Pool = import 'pools'
local Sweep = import 'sweep'
local Worker = import 'workers'

local REASON = 'its worker shut down'

local worker, moved_any = Worker.get(params.worker), false
if worker then
  moved_any = BATCH > Sweep.remove_worker(worker, BATCH, function(job)
    if not Lifecycle.finish_unless_resumable(job, REASON) then Lifecycle.requeue(job, REASON) end
  end)
  if call('HLEN', KEY.profiles) == 0 then Pool.delete_idle(now) end -- no worker is left to sweep
end
commit()
return reply(moved_any and Worker.get(params.worker) and 'more' or 'done')
