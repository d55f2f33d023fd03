#!lua flags=no-writes
-- Reads a page of each of several lanes, the latest entry first.
-- params: pages, each {a lane's id, the entry to read back from, how many}
-- reply:  for each, what XREVRANGE gives
local KEY = import 'schema'
local call, params, reply = import 'base'

local pages = {}
for i, page in ipairs(params.pages) do
  pages[i] = call('XREVRANGE', KEY.lane .. page[1], page[2], '-', 'COUNT', page[3])
end
return reply(pages)
