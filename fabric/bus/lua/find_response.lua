#!lua flags=no-writes
-- Finds the engine that keeps a Responses reply, for the turn that names it as previous_response_id.
-- params: response
-- reply:  the engine's id, or nil if it is not known or no longer has a worker
--#include workers

local stored = RotatingHash(P .. 'responses').get({ params.response })[1]
local worker, engine = string.match(stored or '', '^(%w+) (%w+)$')
if not worker or Worker.get(worker) then return engine end
for _, id in ipairs(call('HKEYS', P .. 'workers')) do -- the worker may have been restarted
  if Worker.get(id).engine == engine then return engine end
end
