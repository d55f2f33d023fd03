#!lua flags=allow-oom
-- Drains the live workers with this name or id, or puts them back in service.
-- params: worker, drained
-- reply:  how many there are
--#include upkeep

local matched = {}
for _, id in ipairs(call('HKEYS', P .. 'workers')) do
  local worker = Worker.get(id)
  if (id == params.worker or worker.name == params.worker) and call('EXISTS', P .. 'alive:' .. id) == 1 then
    worker.drained = params.drained
    Worker.put(id, worker)
    matched[#matched + 1] = worker
  end
end
for _, worker in ipairs(matched) do Upkeep.attend(worker) end
commit()
return #matched
