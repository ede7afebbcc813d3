// Graphs, their instances, and stream capture. Conditional nodes are checked, and never run.
#include "state.h"

#define EACH_NODE(node, graph) \
  EACH (node)                  \
    if (node->live && node->kind == NODE && node->owner == graph)

Object *add_node(Object *graph, const Work *work) {
  Object *node = create(NODE, graph);
  node->work = *work;
  return node;
}

// Copies the nodes in the order in which they were added, which respects every edge.
static void copy_nodes(Object *from, Object *to) {
  EACH_NODE (node, from) {
    Object *copy = add_node(to, &node->work);
    copy->original = node;
    EACH (inner)
      if (inner->kind == GRAPH && inner->owner == node &&
          node->work.params.type == CU_GRAPH_NODE_TYPE_GRAPH)
        copy_nodes(inner, to);
  }
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  REQUIRE(flags == 0);
  ENTER;
  *graph = (CUgraph)create(GRAPH, NULL);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) { return release(__func__, graph, GRAPH); }

#undef cuGraphAddNode
CUresult cuGraphAddNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t count,
                        CUgraphNodeParams *params) {
  return complain("%s is retired", __func__);
}

#if RELEASE >= 12030
CUresult cuGraphAddNode_v2(CUgraphNode *out, CUgraph handle, const CUgraphNode *after,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *params) {
  USE(graph, handle, GRAPH);
  REQUIRE(out && count <= MAX_EDGES && (after || !count));
  Work work;
  REQUIRE(read_work(__func__, params, &work) == CUDA_SUCCESS);
  ENTER;
  Object *node = add_node(graph, &work);
  if (params->type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
    USE(condition, (void *)params->conditional.handle, CONDITION);
    REQUIRE(!params->conditional.phGraph_out && params->conditional.size <= MAX_EDGES);
    for (unsigned i = 0; i < params->conditional.size; i++)
      node->bodies[i] = (CUgraph)create(GRAPH, node);
    params->conditional.phGraph_out = node->bodies;
  } else if (params->type == CU_GRAPH_NODE_TYPE_GRAPH) {
    USE(child, params->graph.graph, GRAPH);
    copy_nodes(child, create(GRAPH, node));
  }
  note("%s in %s: ", node->name, graph->name);
  note_work(&work);
  for (size_t i = 0; i < count; i++) {
    USE(earlier, after[i], NODE);
    REQUIRE(earlier->owner == graph);
    CUgraphEdgeData edge = edges ? edges[i] : (CUgraphEdgeData){0};
    bool is_programmatic = edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    REQUIRE(edge.from_port == (is_programmatic ? CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC : 0) &&
            edge.to_port == 0);
    REQUIRE(!is_programmatic || (params->type == CU_GRAPH_NODE_TYPE_KERNEL &&
                                 earlier->work.params.type == params->type));
    note("; after %s%s", earlier->name, is_programmatic ? ", programmatic" : "");
    node->after[i] = earlier, node->edges[i] = edge, node->size++;
  }
  note("\n");
  *out = (CUgraphNode)node;
  return CUDA_SUCCESS;
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *out, CUgraph handle,
                                        CUcontext context_handle, unsigned initial,
                                        unsigned flags) {
  USE(graph, handle, GRAPH);
  USE(context, context_handle, CONTEXT);
  // Without this flag a WHILE body never runs, and every call succeeds.
  REQUIRE(flags == CU_GRAPH_COND_ASSIGN_DEFAULT);
  ENTER;
  Object *condition = create(CONDITION, graph);
  note("%s in %s: starts at %u\n", condition->name, graph->name, initial);
  *out = (CUgraphConditionalHandle)condition;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream handle, CUgraph into, const CUgraphNode *after,
                                     const CUgraphEdgeData *edges, size_t count,
                                     CUstreamCaptureMode mode) {
  USE(stream, handle, STREAM);
  USE(graph, into, GRAPH);
  REQUIRE(!stream->capture && count == 0 && mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  ENTER;
  note("capture into %s\n", graph->name);
  stream->capture = graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetEdges_v2(CUgraph handle, CUgraphNode *from, CUgraphNode *to,
                            CUgraphEdgeData *edges, size_t *count) {
  USE(graph, handle, GRAPH);
  ENTER;
  size_t found = 0;
  EACH_NODE (node, graph)
    for (size_t i = 0; i < node->size; i++, found++) {
      if (!from) continue;
      REQUIRE(found < *count);
      from[found] = (CUgraphNode)node->after[i], to[found] = (CUgraphNode)node,
      edges[found] = node->edges[i];
    }
  *count = found;
  return CUDA_SUCCESS;
}
#endif

CUresult cuGraphDestroyNode(CUgraphNode handle) {
  USE(node, handle, NODE);
  ENTER;
  note("destroy %s\n", node->name);
  destroy(node);
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue *value) {
  USE(node, handle, NODE);
  ENTER;
  if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
    note("%s: clusters of %ux%ux%u\n", node->name, value->clusterDim.x, value->clusterDim.y,
         value->clusterDim.z);
  } else {
    REQUIRE(id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
    note("%s: cooperative %d\n", node->name, value->cooperative);
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
  USE(graph, handle, GRAPH);
  ENTER;
  size_t found = 0;
  EACH_NODE (node, graph) {
    REQUIRE(!nodes || found < *count);
    if (nodes) nodes[found] = (CUgraphNode)node;
    found++;
  }
  *count = found;
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode handle, CUgraphNodeType *type) {
  USE(node, handle, NODE);
  ENTER;
  *type = node->work.params.type;
  return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS *params) {
  USE(node, handle, NODE);
  ENTER;
  for (int i = 0; i < MAX_PARAMETERS; i++) node->work.pointers[i] = &node->work.arguments[i];
  memcpy(params, &node->work.params.kernel, sizeof *params);
  params->kernelParams = node->work.pointers;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph handle, unsigned long long flags) {
  USE(graph, handle, GRAPH);
  ENTER;
  Object *exec = create(EXEC, NULL);
  note("%s of %s, flags %llu\n", exec->name, graph->name, flags);
  copy_nodes(graph, exec);
  *out = (CUgraphExec)exec;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec) { return release(__func__, exec, EXEC); }

CUresult cuGraphExecNodeSetParams(CUgraphExec exec_handle, CUgraphNode handle,
                                  CUgraphNodeParams *params) {
  USE(exec, exec_handle, EXEC);
  USE(node, handle, NODE);
  Work work;
  REQUIRE(params->type == node->work.params.type &&
          read_work(__func__, params, &work) == CUDA_SUCCESS);
  ENTER;
  EACH_NODE (copy, exec)
    if (copy->original == node) copy->work = work;
  note("%s in %s: ", node->name, exec->name);
  note_work(&work);
  note("\n");
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec exec, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS *launch) {
  CUDA_KERNEL_NODE_PARAMS_v3 kernel = {
      .func = launch->func,
      .kern = launch->kern,
      .ctx = launch->ctx,
      .sharedMemBytes = launch->sharedMemBytes,
      .gridDimX = launch->gridDimX,
      .gridDimY = launch->gridDimY,
      .gridDimZ = launch->gridDimZ,
      .blockDimX = launch->blockDimX,
      .blockDimY = launch->blockDimY,
      .blockDimZ = launch->blockDimZ,
      .kernelParams = launch->kernelParams,
      .extra = launch->extra,
  };
  return cuGraphExecNodeSetParams(
      exec, node, &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_KERNEL, .kernel = kernel});
}

CUresult cuGraphUpload(CUgraphExec exec_handle, CUstream handle) {
  USE(exec, exec_handle, EXEC);
  USE(stream, handle, STREAM);
  return fails(__func__) ? FAULT : CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec exec_handle, CUstream handle) {
  USE(exec, exec_handle, EXEC);
  USE(stream, handle, STREAM);
  ENTER;
  note("launch %s on %s\n", exec->name, stream->name);
  EACH_NODE (node, exec) run(&node->work);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  USE(stream, handle, STREAM);
  REQUIRE(!stream->capture && mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  ENTER;
  stream->capture = create(GRAPH, NULL);
  return CUDA_SUCCESS;
}

// As with the real driver, a capture that fails has ended too, and gives no graph.
CUresult cuStreamEndCapture(CUstream handle, CUgraph *out) {
  USE(stream, handle, STREAM);
  USE(graph, stream->capture, GRAPH);
  stream->capture = NULL;
  bool failed = fails(__func__);
  if (failed && !graph->owner) destroy(graph);
  *out = failed ? NULL : (CUgraph)graph;
  return failed ? FAULT : CUDA_SUCCESS;
}
