#!lua flags=no-writes
-- Finds the engine that keeps a Responses reply, for the turn that names it as previous_response_id.
-- params: response
-- reply:  the engine's id, or nil if it is not known or no longer has a worker
local KEY = import 'schema'
local call, params, reply = import 'base'
local RotatingHash = import 'rotating_hash'
local Worker = import 'workers'

local stored = RotatingHash.get(KEY.responses, { params.response })[1]
local worker, engine = string.match(stored or '', '^(%w+) (%w+)$')
if not worker or Worker.get(worker) then return reply(engine) end
for _, id in ipairs(call('HKEYS', KEY.workers)) do -- the worker may have been restarted
  if (Worker.get(id) or {}).engine == engine then return reply(engine) end
end
return reply()
