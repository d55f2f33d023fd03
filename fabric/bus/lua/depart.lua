#!lua flags=allow-oom
-- A worker leaves the fabric. Jobs that it still has go back at no cost of an attempt, if they can.
-- params: worker
-- reply:  1 once it is gone; 0 if it must call again
--#include upkeep

local REASON = 'its worker shut down'

local worker = Worker.get(params.worker)
if worker then
  Upkeep.retire(worker, STEPS, function(job)
    if not Life.finish_unless_resumable(job, REASON) then Life.requeue(job, REASON) end
  end)
  if call('HLEN', P .. 'profiles') == 0 then Pool.forget_idle(now) end -- nobody is left to sweep
end
commit()
return Worker.get(params.worker) and 0 or 1
