#!lua flags=allow-oom
-- The shard's live workers, its pools, and the server that holds it.
-- reply:  {{{card, profile}, ...}, {{id, counts, workers that fit}, ...}, settings, INFO's text}
--#include upkeep

Upkeep.sweep()
commit()

local workers, cards = {}, call('HGETALL', P .. 'workers')
for i = 1, #cards, 2 do
  if call('EXISTS', P .. 'alive:' .. cards[i]) == 1 then
    workers[#workers + 1] = { cards[i + 1], call('HGET', P .. 'profiles', cards[i]) }
  end
end
local pools, counts = {}, call('HGETALL', P .. 'pools')
for i = 1, #counts, 2 do
  pools[#pools + 1] = { counts[i], counts[i + 1], call('SCARD', P .. 'serves:' .. counts[i]) }
end
local info = redis.pcall('INFO', 'memory', 'persistence')
return { workers, pools, call('HGETALL', SHARD), type(info) == 'string' and info or '' }
